from tests.artifact.fuzz import fuzz


def test_damaged_files_are_read_or_refused(tmp_path):
    accepted, refused, faults = fuzz(tmp_path, range(400))
    assert faults == {}
    assert accepted > 50 and refused > 300
