"""The configs of real models that are too large to test with, and a folder with one and no weights."""

from tests import tiny


def _decoder(kind, vocab, hidden, mlp, layers, heads, kv_heads, **fields):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return tiny.hf_config(
        kind,
        vocab_size=vocab,
        num_key_value_heads=kv_heads,
        max_position_embeddings=8192,
        dtype="bfloat16",
        **sizes,
        **fields,
    )


SHAPES = {
    "meta-llama/Llama-3.1-8B-Instruct": _decoder("llama", 128256, 4096, 14336, 32, 32, 8),
    "Qwen/Qwen2.5-1.5B-Instruct": _decoder("qwen2", 151936, 1536, 8960, 28, 12, 2, tie_word_embeddings=True),
    "Qwen/Qwen2.5-7B-Instruct": _decoder("qwen2", 152064, 3584, 18944, 28, 28, 4),
}


def write_shape(folder, name):
    SHAPES[name].save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
