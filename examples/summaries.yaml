# Fine-tune T5 to summarise Python functions. `make summaries` runs these two commands:
#
#     python examples/standard_library.py runs/functions
#     treadle train examples/summaries.yaml
#
# It is sized for a laptop's processor. On a GPU, raise the lengths and the steps.
task: seq2seq
directory: runs/summaries
keep: 1
model: {name: google-t5/t5-small}
data:
  train: runs/functions/train.jsonl
  valid: runs/functions/valid.jsonl
  source: code
  target: summary
  prefix: "summarize: "
  max_length: 32
  max_target_length: 32
  max_tokens: 768
generation: {max_new_tokens: 24}
optimizer: {name: AdamW, lr: 1e-3}
schedule: {name: linear, warmup: 0.1}
fit:
  steps: 200
  validate: {steps: 100}
  checkpoint: {steps: 25}
  best: {maximize: valid/bleu}
