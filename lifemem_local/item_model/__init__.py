"""The pre-trained item model, which predicts answers to a question that nobody was asked."""
