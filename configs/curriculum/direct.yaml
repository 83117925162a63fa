name: direct
shortest: 4
start: null
