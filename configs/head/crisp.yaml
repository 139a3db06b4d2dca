kind: crisp
