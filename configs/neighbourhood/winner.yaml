kind: winner
