"""PyTorch modules with the weights of other reference models, which stand for their exports."""

from typing import Any

import torch
import transformers

from reference_models import mixtures, stateful


def decoder(kind: str = "Mistral", blocks: int = 2, **settings: object) -> Any:
    """Returns a `Mistral` or a `Llama`. With no `settings`, it computes what the decoder does."""
    sizes = stateful.Sizes()
    usual = {
        "vocab_size": sizes.words,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.inner,
        "num_hidden_layers": blocks,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.shared_heads,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "sliding_window": None,
    }
    model = getattr(transformers, f"{kind}ForCausalLM")(getattr(transformers, f"{kind}Config")(**usual | settings))
    weights = stateful.weights_of_the_decoder(blocks)
    model.model.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()})
    return model.eval()


class Mixture(torch.nn.Module):
    """It computes what `mixtures.mixture` does."""

    def __init__(self) -> None:
        super().__init__()
        for name, values in mixtures.weights().items():
            self.register_parameter(name, torch.nn.Parameter(torch.from_numpy(values)))

    def forward(self, input_ids: Any) -> Any:
        x = self.table[input_ids[0]]
        scores, chosen = (x @ self.router).topk(2)
        return (scores.softmax(-1)[..., None] * (x[:, None, None] @ self.experts[chosen])[:, :, 0]).sum(1)
