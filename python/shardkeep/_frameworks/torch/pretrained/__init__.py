"""Models of transformers, PEFT, diffusers and timm, whose files have names of their own.

No code here knows a model. It asks the installed library, and runs that library's conversions on
tensors without data.
"""
