"""On MiniLM: the search's time against uniform palettes by coremltools, and its memory as it tries more recipes."""

from __future__ import annotations

import tempfile
from pathlib import Path

import psutil
from coreml_recipes import minilm, search_on
from timing import DOCTOR, python, report, seconds, table

from matrix.session import Session, Settings

#: At one size, and with only the two workarounds without which BERT does not convert.
BY_HAND = """
import coremltools as ct, numpy as np, torch, transformers
from coremltools.converters.mil import Builder as mb, register_torch_op
from coremltools.converters.mil.frontend.torch import ops

@register_torch_op
def new_ones(context, node):
    context.add(mb.const(val=True, name=node.name))

def cast(context, node, dtype, name):
    context.add(mb.const(val=dtype(np.asarray(context[node.inputs[0]].val).item()), name=node.name), node.name)

class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained({name!r})
    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).to_tuple()

ops._cast, ones = cast, torch.ones(4, 32, dtype=torch.int64)
model = ct.convert(
    torch.jit.trace(Plain().eval(), (ones, ones), check_trace=False),
    inputs=[ct.TensorType(name=name, shape=ones.shape, dtype=np.int32) for name in ("input_ids", "attention_mask")],
    minimum_deployment_target=ct.target.iOS18,
    skip_model_load=True,
)
for bits in (1, 2, 3, 4, 6, 8):
    config = ct.optimize.coreml.OptimizationConfig(ct.optimize.coreml.OpPalettizerConfig(mode="kmeans", nbits=bits))
    ct.optimize.coreml.palettize_weights(model, config).save(f"{{bits}}.mlpackage")
"""
RECIPES = (5, 15, 30)


def memory() -> None:
    with Session(Settings(timeout=3600)) as session:
        search, sizes = search_on(session, minilm)[-1], []
        for tried in range(1, RECIPES[-1] + 1):
            search.measured(search.allocator.mixed(search.noises, 2 + tried / 5))
            processes = [psutil.Process(), *psutil.Process().children()]
            if tried in RECIPES:
                sizes.append(f"{sum(one.memory_info().rss for one in processes) / 1e6:.0f} MB")
    table(["Memory of all processes", *(f"After {number} recipes" for number in RECIPES)], ["", *sizes])


with tempfile.TemporaryDirectory() as folder:
    name, texts = minilm(Path(folder), unseen=False)
    ours = seconds([*DOCTOR, "optimize", name, "--bits", "4", "--inputs", str(texts), "-o", f"{folder}/out"])
theirs = seconds(python(BY_HAND.format(name=name)))
report("`doctor optimize --bits 4`", [ours], "convert, and six uniform palettes", [theirs])
print()
memory()
