"""The routed experts of a mixture. vLLM does the routing, and runs shared experts as linears.

method.py      sets up and runs a layer's experts
lora.py        the same where LoRA adapters may change them
modular.py     gives that method the form of kernel that vLLM's LoRA insists on
support.py     vLLM's activations in our terms, and the settings that cannot work
share.py       which experts this rank holds, and which rows and columns of each
loader.py      checked loading of their tensors ...
stored.py      ... from a checkpoint that is already NVFP4
at_load.py     ... from one that is quantized as it loads
direct.py      gets their tensors past a model's own loading code
"""
