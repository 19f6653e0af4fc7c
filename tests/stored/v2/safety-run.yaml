policy: ./first
problems:
  source: ./requests.jsonl
  test: 2
safety:
  cache: null
  methods:
  - plain
  - alert
  on_cut_off: judge
sampling:
  max_new_tokens: 4
