steps: 50
optimizer:
  lr: 0.1
