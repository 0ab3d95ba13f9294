default_stage:
  default_modifiers:
    QuantizationModifier:
      targets: [Linear]
      ignore: [lm_head, 're:.*1.self_attn.o_proj']
      scheme: NVFP4
      kv_cache_scheme: {num_bits: 8, type: float, symmetric: true, group_size: null, strategy: tensor,
        dynamic: false}
      bypass_divisibility_checks: false
      requires_calibration_data: true
