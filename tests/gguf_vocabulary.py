"""Serves a tokenizer with llama.cpp, inside the smallest model that the server will load."""

from contextlib import contextmanager

import gguf
import numpy as np

from pretrainer.model_io.gguf.vocabulary import add_vocabulary

from llama_cpp_server import llama_server

WIDTH = 32
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


@contextmanager
def served(tokenizer, path, name="test", **options):
    """Yield a server that has the tokenizer and five spare rows, and what `add_vocabulary` gave."""
    rows = tokenizer.size + 5
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_context_length(64)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    vocabulary = add_vocabulary(writer, tokenizer, rows, **options)
    writer.add_tensor("token_embd.weight", np.zeros((rows, WIDTH), np.float16))
    for norm in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{norm}.weight", np.ones(WIDTH, np.float32))
    for matrix in MATRICES:
        writer.add_tensor(f"blk.0.{matrix}.weight", np.zeros((WIDTH, WIDTH), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with llama_server(path, "--fit", "off") as server:
        yield server, vocabulary
