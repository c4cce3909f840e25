"""Imports what a run imports, so that processes forked afterwards start at once."""

from importlib import import_module

for name in (
    "sentence_transformers",
    "transformers.models.bert.modeling_bert",
    "lifemem_local.methods.plus.predictor",
    "lifemem_local.report.page",
    "lifemem_local.survey.panel.loading",
    "lifemem_local.training.torch_backend",
    "lifemem_local.pipeline.run",
):
    import_module(name)
