"""Makes the fixtures of this folder with Inductor: `python tests/trace/foreign/make.py`. It takes two minutes.

aot.pt2 and aot.log are AOTInductor's build of net.py, and jit.log is torch.compile's, with tanh in the second block.
Paths are made neutral. The library, the runtime's own source and most records that tc does not read are left out.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).parent
PROGRAMS = {
    "aot": "torch._inductor.aoti_compile_and_package(torch.export.export(*net.model()), package_path='aot.pt2')",
    "jit": "module, inputs = net.model(torch.tanh); torch.set_grad_enabled(False); torch.compile(module)(*inputs)",
}
KEPT = re.compile("torch_version|before_pre_grad|inductor_(post_grad|output_code|aot_|provenance)|fw_metadata")


def neutral(text, folder):
    text = text.replace(str(folder), "/src").replace(sysconfig.get_path("purelib"), "/env/site-packages")
    text = re.sub(r"(?s)// Definition of AOTI runtime interface.*?\} // extern \"C\"\n", "", text)
    return re.sub(r"(?s)\n// (Compile|Link) cmd.*", "\n", text)


def copy_log(folder, name, to=HERE):
    records = []
    for record in re.split(r"\n(?=V\d)", next((folder / name).glob("*.log")).read_text().removesuffix("\n")):
        header, _, payload = record.partition("\n\t")
        prefix, _, envelope = header.partition("] ")
        envelope = {key: value for key, value in json.loads(envelope).items() if key != "stack"}
        if payload and KEPT.search(json.dumps(envelope)) and not envelope.keys() & {"chromium_event"}:
            payload = neutral(payload.replace("\n\t", "\n"), folder)
            envelope["has_payload"] = hashlib.md5(payload.encode()).hexdigest()
            records += [f"{prefix}] {neutral(json.dumps(envelope), folder)}", "\t" + payload.replace("\n", "\n\t")]
    (to / f"{name}.log").write_text("\n".join(records) + "\n")


def copy_package(folder, name="aot", to=HERE):
    with zipfile.ZipFile(folder / f"{name}.pt2") as old, zipfile.ZipFile(to / f"{name}.pt2", "w") as new:
        for member in old.namelist():
            text = neutral(old.read(member).decode(), folder) if member.endswith((".cpp", ".json")) else ""
            new.writestr(zipfile.ZipInfo(member), text, zipfile.ZIP_DEFLATED)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        (folder / "net.py").write_text((HERE / "net.py").read_text())
        for name, program in PROGRAMS.items():
            settings = {"TORCH_TRACE": folder / name, "TORCHINDUCTOR_CACHE_DIR": folder / "cache"}
            env = {**os.environ, **settings, "INDUCTOR_PROVENANCE": "1"}
            subprocess.run([sys.executable, "-c", f"import net, torch; {program}"], cwd=folder, env=env, check=True)
            copy_log(folder, name)
        copy_package(folder)


if __name__ == "__main__":
    main()
