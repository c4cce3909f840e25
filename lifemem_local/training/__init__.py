"""The paper's parametric memory: LoRA training on MLX or PyTorch."""
