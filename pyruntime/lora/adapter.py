"""A request's LoRA tensors, checked and placed in the model's joined linear layers."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from pyruntime.checks import finite_copy
from pyruntime.errors import InvalidArgument
from pyruntime.layers.lora_targets import LoraTarget, ModuleId
from pyruntime.models.architecture import Architecture

MAX_RANK = 256

UNSUPPORTED_IDS = {"cross-attention": range(8, 13), "MoE": range(13, 18)}


@dataclass(frozen=True, eq=False)
class LoraModule:
    """Adds b a x to the outputs of a joined layer, from `first_row` on."""

    layer: int
    linear: str
    first_row: int
    a: np.ndarray  # [rank, in_features]
    b: np.ndarray  # [rows, rank]


@dataclass(frozen=True)
class Adapter:
    """Modules in order of layer. Two may cover the same rows, and then both terms are added."""

    digest: bytes  # of the modules, whatever their order and padding in the request
    modules: tuple[LoraModule, ...] = field(compare=False, repr=False)


def read_adapter(
    weights: np.ndarray, lora_config: np.ndarray, architecture: Architecture, dtype: np.dtype
) -> Adapter:
    """Copy a request's lora_weights [1, rows, width] and lora_config [1, rows, 3] into `dtype`."""
    weights = weights[0]
    targets = architecture.lora_targets
    entries = _read_entries(lora_config[0], len(weights), targets)
    modules = []
    digest = hashlib.sha256()
    for (layer, module_id), (row, rank) in sorted(entries.items()):
        place = targets[layer][module_id]
        values = _read_row(weights, row, rank, place, dtype)
        a, b = np.split(values, [rank * place.in_features])
        modules.append(
            LoraModule(
                layer, place.linear, place.first_row, a.reshape(rank, -1), b.reshape(-1, rank)
            )
        )
        digest.update(np.array([layer, module_id, rank], np.int32).data)
        digest.update(values.view(np.uint8).data)
    return Adapter(digest.digest(), tuple(modules))


def _read_entries(
    table: np.ndarray, num_rows: int, targets: list[dict[int, LoraTarget]]
) -> dict[tuple[int, int], tuple[int, int]]:
    """(layer, module id) -> (row, rank)."""
    if table.shape[1] not in (3, 4):
        raise InvalidArgument(
            f"lora_config: expected 3 columns (module id, layer, rank), got {table.shape[1]}"
        )
    if len(table) != num_rows:
        raise InvalidArgument(
            f"lora_config: expected {num_rows} rows, as in lora_weights, got {len(table)}"
        )
    if num_rows == 0:
        raise InvalidArgument("lora_config: expected at least one row, got none")
    entries: dict[tuple[int, int], tuple[int, int]] = {}
    for row, entry in enumerate(table):
        module_id, layer, rank, *dora_flag = entry.tolist()
        if any(dora_flag):
            fault = "DoRA adapters are not supported"
        elif not 0 <= layer < len(targets):
            fault = f"expected a layer from 0 to {len(targets) - 1}, got {layer}"
        elif module_id not in targets[layer]:
            fault = _module_fault(module_id, sorted(map(int, targets[layer])))
        elif not 1 <= rank <= MAX_RANK:
            fault = f"expected a rank from 1 to {MAX_RANK}, got {rank}"
        elif (layer, module_id) in entries:
            fault = f"module {module_id} of layer {layer} is listed twice"
        else:
            entries[layer, module_id] = row, rank
            continue
        raise InvalidArgument(f"lora_config: row {row}: {fault}")
    return entries


def _module_fault(module_id: int, known: list[int]) -> str:
    for kind, ids in UNSUPPORTED_IDS.items():
        if module_id in ids:
            return f"{kind} adapters (module id {module_id}) are not supported"
    if known != list(range(len(known))) or ModuleId.MLP_4H_TO_H not in known:
        return f"expected one of this layer's module ids, {known}, got {module_id}"
    if module_id == ModuleId.MLP_GATE:
        return f"module id {module_id} (mlp_gate) needs a gated MLP, and this model has none"
    return f"expected a module id from 0 to {known[-1]}, got {module_id}"


def _read_row(
    weights: np.ndarray, row: int, rank: int, place: LoraTarget, dtype: np.dtype
) -> np.ndarray:
    name = f"lora_weights: row {row}"
    size = rank * (place.in_features + place.rows)
    layout = f"{size} values (A [{rank}, {place.in_features}], then B [{place.rows}, {rank}])"
    if weights.shape[1] < size:
        raise InvalidArgument(f"{name}: expected {layout}, got {weights.shape[1]}")
    # An adapter for a larger model would otherwise be read as other matrices, without a sign.
    if weights[row, size:].any():
        raise InvalidArgument(f"{name}: expected only zeros after {layout}, got more values")
    return finite_copy(weights[row, :size], dtype, name)
