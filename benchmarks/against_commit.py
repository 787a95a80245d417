"""This checkout against an earlier commit: ``against_commit.py COMMIT [WORD ...]``. The words choose rows."""

import compileall
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import samples
from huggingface_hub import hf_hub_download
from timing import in_turns, table

ROOT, MINILM = Path(__file__).resolve().parent.parent, "sentence-transformers/all-MiniLM-L6-v2"
#: Runs the command from the source in the folder that is named first.
FROM_FOLDER = "import sys; sys.path.insert(0, sys.argv.pop(1)); from doctor.cli import main; sys.exit(main())"


def row(title: str, arguments: list[str], rounds: int, earlier: str) -> list[str]:
    now, then = in_turns(
        *([sys.executable, "-c", FROM_FOLDER, str(one), *arguments] for one in (ROOT, earlier)), rounds
    )
    shown = [f"{statistics.median(times):.3g} s ({min(times):.3g} to {max(times):.3g})" for times in (now, then)]
    return [title, *shown, f"{statistics.median(now) / statistics.median(then):.2f}×"]


with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as work:
    archive = subprocess.run(["git", "-C", ROOT, "archive", sys.argv[1]], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    compileall.compile_dir(source, quiet=2)
    inputs, onnx = (
        str(samples.write(Path(work), False, 64)),
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    )
    commands = {
        "`doctor`, cold": (["--no-cache"], 7),
        "`doctor`, cached": ([], 31),
        "`check` on MiniLM's ONNX file": (["check", onnx], 7),
        "`check` on MiniLM itself": (["check", MINILM], 5),
        "`optimize` on MiniLM": (["optimize", MINILM, "--inputs", inputs, "-o", f"{work}/out"], 3),
    }
    chosen = [title for title in commands if any(word in title for word in sys.argv[2:] or [""])]
    table(("Command", "Now", sys.argv[1], "Ratio"), *(row(title, *commands[title], source) for title in chosen))
