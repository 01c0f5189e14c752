"""Converts SmolLM2's published weights to a 4-bit GGUF file, with numpy alone."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quantization
from numpy.typing import NDArray
from tqdm import tqdm

SOURCE_FILES = CONFIG, TOKENIZER, WEIGHTS = ("config.json", "tokenizer.json", "model.safetensors")


def convert(source: Path, target: Path) -> None:
    config = json.loads((source / CONFIG).read_bytes())
    with closing(gguf.GGUFWriter(target, "llama")) as writer:
        _add_sizes(writer, config)
        _add_tokenizer(writer, config, json.loads((source / TOKENIZER).read_bytes()))
        _add_tensors(writer, config, _map_tensors(source / WEIGHTS))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_sizes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(
    writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]
) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _add_tensors(
    writer: gguf.GGUFWriter, config: dict[str, Any], tensors: dict[str, NDArray[np.uint8]]
) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for source_name, raw in tqdm(tensors.items(), desc="Converting", unit="tensor"):
        name = names[source_name.removesuffix(".weight")]
        weights = gguf.dequantize(raw, Quantization.BF16)
        if name.endswith(("attn_q", "attn_k")):
            weights = _in_rotary_order(weights, head_size)
        kind = _quantization(name, weights)
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, kind), raw_dtype=kind)


def _map_tensors(path: Path) -> dict[str, NDArray[np.uint8]]:
    """Map each tensor's rows as bytes: numpy has no BF16, so `safetensors` cannot load them."""
    file = np.memmap(path, dtype=np.uint8, mode="r")
    header_end = 8 + int.from_bytes(file[:8].tobytes(), "little")
    header = json.loads(file[8:header_end].tobytes())
    header.pop("__metadata__", None)
    data = np.asarray(file[header_end:])
    return {
        name: data[slice(*entry["data_offsets"])].reshape(*entry["shape"][:-1], -1)
        for name, entry in header.items()
    }


def _in_rotary_order(weights: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Interleave the two halves of each head, because ggml rotates adjacent rows together."""
    halves = weights.reshape(-1, 2, head_size // 2, weights.shape[-1])
    return halves.swapaxes(1, 2).reshape(weights.shape)


def _quantization(name: str, weights: NDArray[np.float32]) -> Quantization:
    if weights.ndim == 1:
        return Quantization.F32
    return Quantization.Q8_0 if name == "token_embd" else Quantization.Q4_0
