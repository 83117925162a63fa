defaults:
  - command
  - report_defaults
  - _self_

hydra:
  help:
    header: Rebuild a run's tables, figures and report from its trials.jsonl; logger=wandb also logs it.

analyses:
  rlt: rlt.mechanism.report:analyse
  rlt_train: rlt.training.job:analyse
  rlt_evaluate: rlt.mechanism.accuracy:analyse
  rlt_intervene: rlt.mechanism.programs.intervention_report:analyse
  rlt_forming: rlt.mechanism.programs.forming:analyse
  rlt_probe: rlt.mechanism.programs.probing:analyse
  rlt_patch: rlt.mechanism.report:analyse
  rlt_trace: rlt.mechanism.programs.tracing:analyse
  rlt_swap_text: rlt.mechanism.text.report:analyse
  rlt_study: rlt.studies.runner:analyse
  rlt_compare: rlt.comparison.report:analyse
  coconut_eval: coconut_eval.evaluation:analyse
  coconut_eval_train: coconut_eval.training.run:analyse
  coconut_eval_matched: coconut_eval.training.registers:analyse
  huginn_eval: rlt.mechanism.report:analyse
  huginn_eval_train: huginn_eval.training.run:analyse
  huginn_eval_matched: huginn_eval.training.comparison:analyse
