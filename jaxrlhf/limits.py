"""The limits on input. Each is well above real use, and is checked before the work that it would make too large."""

MEGABYTE = 2**20

MAX_INTEGER = 2**31 - 1
"""Of any whole number in the settings, since the devices count in 32 bits."""
MAX_BATCH = 2**20
"""Responses, texts or pairs in one step."""
MAX_STEP_TOKENS = 2**31 - 1
"""Of a step's prompts and responses, with their padding."""
MAX_EPOCHS = 256
MAX_LORA_RANK = 4096
MAX_RETRIES = 1000

MAX_CONFIG_BYTES = MEGABYTE
MAX_CONFIG_VALUES = 100_000
"""With each YAML alias counted as all that it stands for."""
MAX_CONFIG_DEPTH = 32

MAX_LINE_CHARACTERS = 64 * MEGABYTE
"""Of one line of a data file."""
MAX_TEXT_BYTES = 8 * MEGABYTE
"""Of one prompt or example: about two million tokens."""
MAX_COLUMNS = 1000
MAX_ROW_DEPTH = 200
"""The parser of JSON Lines has this limit of its own."""

MAX_MODEL_JSON_BYTES = 32 * MEGABYTE
"""Of a model's config, and of the index of its weights."""
MAX_MODEL_SIZES = {
    ("num_hidden_layers", "n_layer", "n_layers", "num_attention_heads", "n_head", "n_heads"): 1024,
    ("num_key_value_heads", "type_vocab_size"): 1024,
    ("head_dim",): 4096,
    ("hidden_size", "n_embd", "dim", "num_labels"): 2**16,
    ("intermediate_size", "n_inner", "hidden_dim"): 2**19,
    ("vocab_size",): 2**21,
    ("max_position_embeddings", "n_positions"): 2**24,
}
"""By the names that config.json has for them."""
