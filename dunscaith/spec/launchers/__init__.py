"""Recognises torchrun, accelerate and deepspeed in a command, and fits their flags to the job."""
