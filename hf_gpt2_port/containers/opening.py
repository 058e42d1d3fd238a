"""Open a file with the container that its contents call for."""

from pathlib import Path
from typing import Any

from hf_gpt2_port.containers import archives, torch_file, zero
from hf_gpt2_port.containers.contents import Contents, with_twins
from hf_gpt2_port.containers.distributed import read_distributed
from hf_gpt2_port.containers.flax_msgpack import read_msgpack
from hf_gpt2_port.containers.safetensors_file import read_safetensors
from hf_gpt2_port.containers.sniffing import PICKLED, Kind, sniff, unrecognised
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.state_dicts import StateDict, find_state_dict, flatten
from hf_gpt2_port.containers.tf_bundle import read_bundle
from hf_gpt2_port.containers.torch_pickles import read_legacy, read_plain
from hf_gpt2_port.containers.wrapped_settings import unwrap_settings
from hf_gpt2_port.errors import CheckpointError, damaged
from hf_gpt2_port.plumbing.paths import beside


def open_weights(path: Path, files: SourceFiles, choice: str | None = None) -> StateDict:
    """Open one file, or all the shards that it lists. The tensors' values stay on disk.

    `choice` is the key of the model to take, where a file has several.
    """
    kind = sniff(files.use(path))
    if kind is Kind.SHARD_INDEX:
        return _open_shards(path, files)
    return _open(path, kind, files, choice)


def read_tree(path: Path, files: SourceFiles) -> Any:
    """Return all that a pickle or a torch file holds, as plain values and lazy tensors."""
    return _read(path, sniff(path), files).tree


def is_archive(path: Path) -> bool:
    """Tell whether a file is a tar or a zip of other files, and not one that torch wrote."""
    kind = sniff(path)
    if kind is not Kind.ZIP:
        return kind is Kind.TAR
    with archives.open_zip(path) as archive:
        return torch_file.pickle_member(archive) is None


def _open(
    path: Path, kind: Kind | None, files: SourceFiles, choice: str | None = None
) -> StateDict:
    contents = _read(path, kind, files)
    is_zero = zero.is_deepspeed(contents.tree)
    if is_zero:
        contents = zero.with_whole_weights(path, contents, files)
    tree = contents.tree
    state = find_state_dict(path, tree, choice) if kind in PICKLED else flatten(path, tree)
    state.beside |= contents.metadata
    unwrap_settings(state.beside)
    state.kind, state.has_byteorder, state.writer = kind, contents.has_byteorder, contents.writer
    state.is_sharded, state.saved_from = is_zero or kind is Kind.DISTRIBUTED, contents.saved_from
    if contents.verify_checksums:
        state.checks.append(contents.verify_checksums)
    return state


def _read(path: Path, kind: Kind | None, files: SourceFiles) -> Contents:
    match kind:
        case Kind.ZIP:
            return torch_file.read_zip(path, files)
        case Kind.TORCH_LEGACY:
            return Contents(read_legacy(path, files.map(path)))
        case Kind.PICKLE:
            return Contents(read_plain(path, files.map(path)))
        case Kind.DISTRIBUTED:
            return read_distributed(path, files)
        case Kind.TF_BUNDLE:
            return read_bundle(path, files)
        case Kind.SAFETENSORS:
            return read_safetensors(path, files)
        case Kind.MSGPACK:
            return read_msgpack(path, files)
        case Kind.HDF5:
            from hf_gpt2_port.containers.hdf5 import read_hdf5  # h5py is slow to import

            return read_hdf5(path, files)
        case Kind.RAW:  # it has no structure but what its format knows
            return Contents({})
    raise unrecognised(path)


def shard_names(path: Path, index: dict[str, Any]) -> list[str]:
    """List the files that an index names, each once."""
    places = index.get("weight_map")
    # Keras lists several shards for a layer that they share.
    listed = places.values() if isinstance(places, dict) else []
    names = [name for each in listed for name in (each if isinstance(each, list) else [each])]
    if not names or not all(isinstance(name, str) for name in names):
        raise damaged(path, "its weight_map lists no shards")
    if outside := [name for name in names if name in ("", "..") or Path(name).name != name]:
        raise damaged(path, f"it names a shard outside its own folder, {outside[0]}")
    return list(dict.fromkeys(names))


def _open_shards(path: Path, files: SourceFiles) -> StateDict:
    index, whole = files.json(path), StateDict()
    for name in shard_names(path, index):
        shard = files.use(beside(path, name) or path.with_name(name))
        part = _open(shard, sniff(shard), files)
        if repeated := sorted(whole.tensors.keys() & part.tensors.keys()):
            raise CheckpointError(
                f"{shard} holds {repeated[0]}, and so does another shard. "
                "Check that all the shards come from the same save."
            )
        whole.tensors |= part.tensors
        whole.beside |= part.beside
        whole.checks += part.checks
        whole.kind, whole.has_byteorder, whole.writer = part.kind, part.has_byteorder, part.writer
    whole.tensors = with_twins(whole.tensors, index.get("metadata"))
    return whole
