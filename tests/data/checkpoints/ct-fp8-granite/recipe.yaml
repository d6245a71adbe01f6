default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 8, type: float, symmetric: true, group_size: null, strategy: channel,
            dynamic: false, observer: memoryless_minmax}
          input_activations: {num_bits: 8, type: float, symmetric: true, group_size: null,
            strategy: token, dynamic: true}
          output_activations: null
          format: null
      targets: [Linear]
      ignore: ['re:.*lm_head$', 're:.*\.router$', 're:.*\.router\..*$', 're:.*\.gate$', 're:.*\.g_proj$',
        're:.*vision.*$', 're:.*multi_modal.*$']
      bypass_divisibility_checks: false
      requires_calibration_data: false
