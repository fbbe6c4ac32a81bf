"""The prompt that an engine is given, and how its answer is compared."""

VOCABULARY = 128
PROMPT = [(37 * idx + 11) % VOCABULARY for idx in range(20)]
NUM_NEW_TOKENS = 4

# The relative error of logits. Two layers in BF16 leave about 0.01, with any kernels.
TOLERANCE = 0.02


def errors(actual, expected):
    """The relative error of each position's logits, which log-probabilities give but for their mean."""
    actual, expected = (rows.float() - rows.float().mean(-1, keepdim=True) for rows in (actual, expected))
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def assert_agree(actual, expected):
    each = errors(actual, expected)
    print(f"Logits differ by {each.median():.4f} in the median, and by at most {each.max():.4f}.")
    assert (each <= TOLERANCE).all(), each
