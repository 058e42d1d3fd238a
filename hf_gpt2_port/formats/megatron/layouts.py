"""What Megatron has called its tensors: in the models of Megatron-LM, and in Megatron Core."""

from hf_gpt2_port.formats.toolkit import TRANSPOSE, Layout

EMBEDDINGS = [(r"^wte", "embedding.word_embeddings"), (r"^wpe", "embedding.position_embeddings")]
DROPS = [(r"\._extra_state\b", "Transformer Engine's own state")]
LEGACY = [
    Layout(
        [
            *EMBEDDINGS,
            (r"^ln_f", f"{body}.final_{norm}"),
            (r"^h\.", f"{body}.layers."),
            (r"ln_1", f"input_{norm}"),
            (r"ln_2", f"post_attention_{norm}"),
            (r"attn\.c_attn", f"{attention}.query_key_value"),
            (r"attn\.c_proj", f"{attention}.dense"),
            (r"mlp\.c_fc", "mlp.dense_h_to_4h"),
            (r"mlp\.c_proj", "mlp.dense_4h_to_h"),
            (r"^(?!lm_head)", "language_model."),
            (r"^lm_head", head),
        ],
        [TRANSPOSE],
    )
    # Two were renamed in 2021, and not both at once. The norms followed in September 2023.
    for body, attention, norm in (
        ("encoder", "self_attention", "layernorm"),
        ("encoder", "attention", "layernorm"),
        ("transformer", "self_attention", "layernorm"),
        ("transformer", "attention", "layernorm"),
        ("encoder", "self_attention", "norm"),
    )
    # The last stage of a pipeline has a copy of a tied head.
    for head in ("word_embeddings_for_head", "language_model.output_layer")
]
CORE = [
    Layout(
        [
            *EMBEDDINGS,
            (r"^ln_f", "decoder.final_layernorm"),
            (r"^h\.", "decoder.layers."),
            (r"ln_1\.", first_norm),
            (r"ln_2\.", second_norm),
            (r"attn\.c_attn", "self_attention.linear_qkv"),
            (r"attn\.c_proj", "self_attention.linear_proj"),
            (r"mlp\.c_fc", "mlp.linear_fc1"),
            (r"mlp\.c_proj", "mlp.linear_fc2"),
            (r"^lm_head", "output_layer"),
        ],
        [TRANSPOSE],
        DROPS,
    )
    # Transformer Engine fuses each norm with the next matrix, and torch_dist takes its names.
    for first_norm, second_norm in (
        ("input_layernorm.", "pre_mlp_layernorm."),
        ("self_attention.linear_qkv.layer_norm_", "mlp.linear_fc1.layer_norm_"),
    )
]
LAYOUTS = [*LEGACY, *CORE]
