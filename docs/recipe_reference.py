"""The text of recipe.md, from the schema."""

import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from vlm.models.language import DECODERS
from vlm.models.language import config as language
from vlm.models.vision import COMPOSABLE_TOWERS
from vlm.models.vision.config import VisionConfig
from vlm.recipe import schema
from vlm.recipe.section import Section

PAGE = Path(__file__).with_name("recipe.md")
SECTIONS: dict[str, type[Section]] = {
    "`model`": schema.ModelSection,
    "`model.video`": schema.Video,
    "`data`": schema.DataSection,
    "`data.columns`": schema.Columns,
    "A source in `data.train` or `data.valid`": schema.Source,
    "A stage in `data.stages`": schema.Stage,
    "`train`": schema.TrainSection,
    "`train.lora`": schema.Lora,
    "`train.dpo`": schema.DpoSection,
    "`train.orpo`": schema.OrpoSection,
    "`train.simpo`": schema.SimpoSection,
    "`train.grpo`": schema.GrpoSection,
    "`eval`": schema.EvalSection,
    "`parallel`": schema.ParallelSection,
    "`model.language` as a mapping": language.DecoderConfig,
    "`model.language.rope_scaling`": language.RopeScaling,
    "`model.language.mamba`": language.MambaConfig,
    "`model.language.dragon`": language.DragonConfig,
    "`model.language.delta_net`": language.DeltaNetConfig,
    "`model.language.experts`": language.ExpertsConfig,
    "`model.language.unit_scaling`": language.UnitScaling,
    "`model.vision` as a mapping": VisionConfig,
}
FAMILIES = {(language.DecoderConfig, "family"): DECODERS, (VisionConfig, "family"): COMPOSABLE_TOWERS}
INTRODUCTION = """\
# Recipe reference

<!-- Written by `make docs` from vlm/recipe. -->

A recipe is a YAML file, or the name of one in `launch/`. Only the model and `data.train` are required, and an unknown
key is an error. Any key can be overridden on the command line: `train.lr=5e-5`, `train.freeze=[]`,
`model.language.layers=2`. Paths in a file start from that file; paths in overrides and in shipped recipes start from
the working folder.

`output` names the run's folder. By default that is `runs/` and the recipe file's name. All other keys are in sections.
A run's own `recipe.yaml` resumes the run where it now lies, unless you edit or override `output`. `Recipe.save` makes
paths absolute unless it writes to the working folder.

Before training, one warning lists the keys that you set and that have no effect, such as `kv_heads` without attention.
Keys from a shipped recipe, a nanotron config or a file that `Recipe.save` or a run wrote are not listed unless you
override them. A warm-up or `decay_start` past the last step, or a decay inside the warm-up, also gets a warning.
"""


def render() -> str:
    tables = [
        f"## {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        + "".join(_row(key, field, FAMILIES.get((section, key))) for key, field in section.model_fields.items())
        for title, section in SECTIONS.items()
    ]
    return "\n".join([INTRODUCTION, *tables])


def _row(key: str, field: FieldInfo, table: dict[str, Any] | None) -> str:
    default = field.get_default(call_default_factory=True)
    shown = "" if default is None or isinstance(default, Section) else "required"
    if shown and not field.is_required():
        shown = "`" + json.dumps(default).replace('"', "") + "`"
    choices = ", ".join(f"`{choice}`" for choice in table or _choices(field.annotation))
    meaning = " ".join(filter(None, [" ".join((field.description or "").split()), choices and f"Takes {choices}."]))
    return f"| `{key}` | {shown} | {meaning} |\n"


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
