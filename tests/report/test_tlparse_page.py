"""tlparse's own page, made from tc's trace log."""

import shutil
import subprocess
import sysconfig

from tests.report.driving import names, texts


def test_tlparse_highlights_a_launch_both_ways(page, transformer, ups, tmp_path):
    program = shutil.which("tlparse", path=sysconfig.get_path("scripts")) or "tlparse"
    options = ["-o", tmp_path, "--overwrite", "--inductor-provenance", "--strict", "--no-browser"]
    subprocess.run(
        [program, transformer.path.with_suffix(".trace") / "trace.log", *options], check=True, capture_output=True
    )
    page.goto(next(tmp_path.glob("provenance_tracking*.html")).as_uri())
    launch = ups[1]  # the second use of a kernel
    code = texts(page, "#generatedCode .line .line-content")
    call = next(k for k, line in enumerate(code) if line.endswith(f"] {launch['key']}")) + 1

    page.locator("#generatedCode .line").nth(call).dispatch_event("click")
    assert names(texts(page, "#preGradGraph .highlight .line-content")) == launch["pre_grad_nodes"]
    assert sorted(names(texts(page, "#postGradGraph .highlight .line-content"))) == sorted(launch["post_grad_nodes"])
    page.locator("#preGradGraph .line", has_text="gelu_1:").dispatch_event("click")
    assert texts(page, "#generatedCode .highlight .line-content") == [code[call]]
