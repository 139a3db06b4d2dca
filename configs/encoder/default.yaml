narrow_fields: 10
wide_fields: 2
narrow_width: auto  # 0.22; or 0.8 for a table, unless binding=false or another option here is changed
wide_width: 0.67
dead_zone: 0.02
t_max: 10.0
tick: 0.03125
