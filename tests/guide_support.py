"""Follows a guide as its reader would, but with no network."""

import contextlib
import io
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

from build_support import ROOT, invoke

CUBINERY = sys.executable, "-m", "cubinery_aot"


def steps(name, device):
    """Saves each block whose first line names a file, and gives each command with the output that the page shows."""
    page = (ROOT / "docs/guides" / name).read_text()
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "console":
            yield from re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)
        elif language != "sh":
            Path(re.match(r"(?:#|/\*) (\w+\.\w+)", block)[1]).write_text(block.replace('"cuda"', f'"{device}"'))


def agrees(shown, printed, exactly):
    """A line of `...` matches any text. Hashes and CUDA versions may differ, and unless `exactly` all numbers."""

    def plain(text):
        text = re.sub(r"CUDA 1\d\.\d+", "CUDA", text)
        text = re.sub(r"\b[0-9a-f]{12}\b", "HASH", text)
        text = text if exactly else re.sub(r"(?<![\w.-])\d[\d,.]*( [kM]?B\b)?", "N", text)
        return " ".join(text.split())

    # A terminal shows a bar in place of these lines.
    printed = re.sub(r"^\[\d+/\d+\] compiled .*\n", "", printed, flags=re.MULTILINE)
    parts = re.split(r"^ *\.\.\.\n", shown, flags=re.MULTILINE)
    return re.fullmatch(".*".join(re.escape(plain(it)) for it in parts), plain(printed))


def shell(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Reader:
    """Works in the current folder. A method stands for the program of its name, and gives its output if it ran."""

    device = "cuda"
    #: Whether its models have the sizes that the page's have, so that scripts print the page's numbers.
    is_exact = True

    def __init__(self, monkeypatch):
        self.site = Path("site-packages").absolute()
        self.site.mkdir()
        for folder in (self.site, Path.cwd()):
            monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))

    def follow(self, name):
        for command, shown in steps(name, self.device):
            program, *arguments = shlex.split(command)
            printed = getattr(self, program)(*arguments) if hasattr(self, program) else shell(program, *arguments)
            exactly = self.is_exact and program != "cubinery"
            assert printed is None or agrees(shown, printed, exactly), f"$ {command}\n{printed}"

    def cubinery(self, *arguments):
        return invoke(*arguments).output

    def python(self, script):
        return shell(sys.executable, script)

    def pip(self, *arguments):
        """Only the kernel wheels are installed. test_end_to_end.py covers cubinery's own."""
        for wheel in Path().glob("dist/*.whl") if "dist/*.whl" in arguments else ():
            with zipfile.ZipFile(wheel) as files:
                files.extractall(self.site)

    def hf(self, _download, name, _option, folder):
        Path(folder).symlink_to(name)


@contextlib.contextmanager
def forgetting_modules():
    """Those of the guide, as the end of a script's process would."""
    try:
        yield
    finally:
        for script in Path().glob("*.py"):
            sys.modules.pop(script.stem, None)


def run_here(script):
    with contextlib.redirect_stdout(io.StringIO()) as printed, forgetting_modules():
        runpy.run_path(script, run_name="__main__")
    return printed.getvalue()


def save_moe_model():
    """A small one. transformers takes a model's name for a folder, if there is one."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    from model_support import make

    folder = "Qwen/Qwen3-30B-A3B"
    make("Qwen3MoeForCausalLM", num_hidden_layers=1).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"A": 3}, []))).save_pretrained(folder)


def save_quantized_models():
    from checkpoint_support import SIZES, in_blocks
    from four_bit_support import checkpoints
    from model_support import make

    config = Path("Qwen/Qwen3-8B-FP8/config.json")
    in_blocks("Qwen3ForCausalLM")[0].save_pretrained(config.parent)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.write_text(json.dumps({**json.loads(config.read_text()), "quantization_config": settings}))
    checkpoints(make("Qwen3ForCausalLM", **SIZES).half(), "awq", Path())[0].rename("Qwen/Qwen3-8B-AWQ")
