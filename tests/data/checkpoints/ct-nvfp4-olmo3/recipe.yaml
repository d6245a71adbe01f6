default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 4, type: float, symmetric: true, group_size: 16, strategy: tensor_group,
            dynamic: false, scale_dtype: torch.float8_e4m3fn, observer: memoryless_minmax}
          input_activations: null
          output_activations: null
          format: null
      targets: [Linear]
      ignore: ['re:.*lm_head$', 're:.*\.router$', 're:.*\.router\..*$', 're:.*\.gate$', 're:.*\.g_proj$',
        're:.*vision.*$', 're:.*multi_modal.*$']
      bypass_divisibility_checks: false
      requires_calibration_data: false
