"""Group-relative policy optimisation on text: each completion is judged against its prompt's.

python docs/examples/completions.py

The model is a table of logits that learns to spell out sums, so it needs only NumPy.
"""

import argparse
import tempfile

import numpy as np

import diskreplay as dr

WORDS = ["zero", "one", "two", "three", "four", "five", "six"]
ANSWERS = {f"{a} + {b} =": WORDS[a + b] for a in range(4) for b in range(4)}
LETTERS = [*sorted(set("".join(WORDS))), "."]  # The full stop ends a completion.
LONGEST, GROUP = 6, 16


def probabilities(logits):
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def score(prompt, completion):
    """The share of the answer that is in place."""
    answer = ANSWERS[prompt] + "."
    return sum(a == b for a, b in zip(answer, completion, strict=False)) / len(answer)


def complete(logits, noise=0.0):
    """The tokens up to the first full stop. With Gumbel noise, they are a sample."""
    tokens = (logits + noise).argmax(axis=-1)
    stops = np.flatnonzero(tokens == len(LETTERS) - 1)
    tokens = tokens[: stops[0] + 1] if len(stops) else tokens
    return tokens, "".join(LETTERS[token] for token in tokens)


def generate(buf, model, version, rng):
    for prompt, logits in model.items():
        for _ in range(GROUP // 2):
            tokens, text = complete(logits, rng.gumbel(size=logits.shape))
            chances = probabilities(logits)[np.arange(len(tokens)), tokens]
            step = {"prompt": prompt, "completion": text, "tokens": tokens, "chances": chances}
            buf.add(step, reward=score(prompt, text), version=version, terminated=True)


def learn(model, groups):
    """`groups` has a row for each prompt. Padding has no tokens, and so no gradient."""
    rewards = np.ma.masked_array(groups["reward"], ~groups.mask)
    spread = rewards.std(axis=1, keepdims=True) + 1e-6
    advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / spread
    for row, prompt in enumerate(groups["prompt"][:, 0]):
        now = probabilities(model[prompt])
        for member in np.flatnonzero(groups.mask[row]):
            length = groups.lengths["tokens"][row, member]
            tokens, then = (groups[name][row, member, :length] for name in ("tokens", "chances"))
            ratio = np.minimum(now[np.arange(length), tokens] / then, 1.2)[:, None]
            gradient = np.eye(len(LETTERS))[tokens] - now[:length]
            model[prompt][:length] += 0.1 * advantages[row, member] * ratio * gradient


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    model = {prompt: np.zeros((LONGEST, len(LETTERS))) for prompt in ANSWERS}
    ragged = {"tokens": dr.Field((None,), "int16"), "chances": dr.Field((None,), "float32")}
    with tempfile.TemporaryDirectory() as folder, dr.open(folder, schema=ragged, seed=0) as buf:
        for version in range(args.rounds):
            generate(buf, model, version, rng)
            buf.expire("version", below=version - 1)  # Keep two policies' completions.
            learn(model, buf.sample_groups(12, by="prompt"))
    texts = {prompt: complete(logits)[1] for prompt, logits in model.items()}
    print("2 + 3 =", texts["2 + 3 ="])
    print(f"mean score: {np.mean([score(*pair) for pair in texts.items()]):.2f}")


if __name__ == "__main__":
    main()
