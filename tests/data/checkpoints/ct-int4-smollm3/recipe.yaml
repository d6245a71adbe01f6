default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 4, type: int, symmetric: true, group_size: 32, strategy: group,
            dynamic: false, observer: memoryless_minmax}
          input_activations: null
          output_activations: null
          format: null
      targets: [Linear]
      ignore: ['re:.*lm_head$', 're:.*\.router$', 're:.*\.router\..*$', 're:.*\.gate$', 're:.*\.g_proj$',
        're:.*vision.*$', 're:.*multi_modal.*$']
      bypass_divisibility_checks: false
      requires_calibration_data: false
