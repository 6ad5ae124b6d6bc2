"""Where a checkpoint's layers are in a model. transformers renames some as it loads, and stacks the experts."""

import functools
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

_STACKING = ["MergeModulelist"], ["MergeModulelist", "Concatenate"]


class Target(NamedTuple):
    parameter: str
    projection: str | None = None  # of an expert, such as "gate_proj"
    is_rearranged: bool = False  # by transformers, in some other way


class Names:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        transforms = get_model_conversion_mapping(model, key_mapping, add_legacy=False)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix, self.state = model.base_model_prefix, model.state_dict()
        # For each projection that is stacked, all those that are joined with it, in order.
        self._joined = {
            source: [each.split(".")[-2] for each in converter.source_patterns]
            for converter in self._converters
            if [type(step).__name__ for step in converter.operations] in _STACKING
            for source in converter.source_patterns
            if "*" in source
        }

    def target_of(self, layer: str) -> Target:
        """That of the weight of a checkpoint's layer."""
        key = f"{layer}.weight"
        renamed, source = rename_source_key(key, self._renamings, self._converters, self._prefix, self.state)
        if source in self._joined:
            return Target(renamed, source.split(".")[-2])
        return Target(key) if renamed not in self.state and key in self.state else Target(renamed, None, bool(source))

    def projections(self, parameter: str) -> list[str] | None:
        """The layers that a checkpoint has for each expert of a stacked parameter, if it has them apart."""
        experts = parameter.rpartition(".")[0]
        for names in self._joined.values():
            renamed, source = rename_source_key(f"{experts}.0.{names[0]}.weight", [], self._converters)
            if renamed == parameter and source in self._joined:
                return self._joined[source]
        return None

    def is_rearranged_when_saved(self, layer: str) -> bool:
        """Or renamed in a way that its other tensors would not follow."""
        weight, scale = f"{layer}.weight", f"{layer}.weight_scale"
        for each in self._reversals:
            (weight, source), (scale, _) = each.rename_source_key(weight), each.rename_source_key(scale)
            if source and isinstance(each, WeightConverter):
                return True
        return not weight.endswith(".weight") or scale != f"{weight}_scale"

    @functools.cached_property
    def _reversals(self) -> list[Any]:
        return [each.reverse_transform() for each in (*self._converters, *reversed(self._renamings))]
