import random

from benchmarks.roofline import need
from pipeline.model.architecture import read_architecture

SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
MODEL = read_architecture(SMOLLM2)
MATRICES = 134_515_008 - 61 * 576  # its published count of parameters, less the norms'


def test_one_token_takes_each_weight_once():
    assert need(MODEL, [[5]], [1], 1) == (2 * MATRICES + 30 * 4 * 576, 2 * MATRICES)


def test_a_token_takes_only_the_experts_that_it_chooses():
    sparse = SMOLLM2 | {"model_type": "mixtral", "intermediate_size": 512, "num_experts_per_tok": 3}
    routers = 30 * 8 * 576
    assert need(read_architecture(sparse), [[5]], [1], 1).traffic == 2 * (MATRICES + routers)


def test_a_batch_reads_the_weights_once_for_each_step():
    assert need(MODEL, [[1], [2], [3]], [4, 10, 4], 3).traffic == 10 * 2 * MATRICES
    assert need(MODEL, [[1], [2], [3]], [4, 10, 4], 1).traffic == 18 * 2 * MATRICES


def test_each_distinct_prefix_counts_once():
    layer, head, keys_and_values = (MATRICES - 49152 * 576) // 30, 49152 * 576, 2 * 192 * 576
    draw = random.Random(0)
    for _ in range(30):
        prompts = [[*(draw.randrange(2) for _ in range(draw.randrange(6))), 9] for _ in range(6)]
        lengths = [draw.randint(1, 4) for _ in prompts]
        texts = [[*prompt, *[-row - 1] * (lengths[row] - 1)] for row, prompt in enumerate(prompts)]
        products = 0
        for prefix in {tuple(text[: end + 1]) for text in texts for end in range(len(text))}:
            each = layer + 2 * 576 * len(prefix)
            products += 30 * each + head if 9 in prefix else 29 * each + keys_and_values
        assert need(MODEL, prompts, lengths, 6).flops == 2 * products
