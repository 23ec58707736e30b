import sys

# diffusers would import it, which starts CUDA. That would not survive a fork.
sys.modules.setdefault("bitsandbytes", None)
