name: short_to_long
