# A small model of Python's own documentation. It needs no download.
out: runs/demo
data:
  train: builtin://python-docs
train:
  minutes: 1
