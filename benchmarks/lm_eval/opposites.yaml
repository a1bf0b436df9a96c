task: opposites
dataset_path: json
dataset_kwargs:
  data_files:
    test: opposites.jsonl
test_split: test
output_type: generate_until
doc_to_text: "The opposite of tall is short.\nThe opposite of young is old.\nThe opposite of {{word}} is"
doc_to_target: " {{opposite}}"
generation_kwargs:
  until: [".", "\n"]
  do_sample: false
  max_gen_toks: 16
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
metadata:
  version: 1
