from sdm_ops.models import SDMHybridConfig, SDMHybridForCausalLM, SDMHybridModel
