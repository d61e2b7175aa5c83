"""Copies of an artifact with other contents."""

import zipfile

import orjson

from toolchain.artifact.writer import ArtifactWriter


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rezip(path, files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def rewrite(path, files):
    """As a build would have written these files, with checksums that fit."""
    with ArtifactWriter(path) as writer:
        for name in sorted(files.keys() - {"checksums.json"}):
            writer.add(name, files[name])
    return path


def with_manifest(built, path, **changes):
    files = contents(built)
    return rewrite(path, files | {"manifest.json": orjson.dumps(orjson.loads(files["manifest.json"]) | changes)})
