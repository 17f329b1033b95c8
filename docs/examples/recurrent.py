"""A recurrent Q-learner that must remember a cue, trained on sequences with stored state.

python docs/examples/recurrent.py
"""

import argparse
import tempfile

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import nn

import diskreplay as dr
from diskreplay.connectors import StateBuffer

ENVS, HIDDEN, LENGTH, GAMMA = 8, 32, 8, 0.9


class Corridor:
    """The first observation shows a cue. Three to six steps on, repeating it earns 1."""

    def __init__(self, rng):
        self.rng = rng
        self.reset()

    def reset(self):
        self.cue, self.left = self.rng.integers(2), self.rng.integers(3, 7)
        self.obs = np.array([2 * self.cue - 1, 0], np.float32)

    def step(self, action):
        done, self.left = self.left == 0, self.left - 1
        self.obs = np.array([0, self.left == 0], np.float32)
        return float(done and action == self.cue), done


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, HIDDEN, batch_first=True), nn.Linear(HIDDEN, 2)
        self.optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)

    def forward(self, obs, prev_action, state):
        """From `[n, length, ...]` inputs and the `[n, HIDDEN]` state before them."""
        outputs, state = self.gru(torch.cat([obs, prev_action[..., None]], -1), state[None])
        return self.head(outputs), state[0]

    @torch.no_grad()
    def act(self, steps):
        names = "obs", "prev_action", "state"
        obs, prev, state = (torch.from_numpy(np.stack([s[name] for s in steps])) for name in names)
        values, state = self(obs[:, None], prev[:, None], state)
        return values[:, 0].argmax(-1).numpy(), state.numpy()

    def learn(self, batch):
        # A sequence may start anywhere in an episode, from the state that the actor had there.
        values, _ = self(batch["obs"], batch["prev_action"], batch["state"][:, 0])
        future = values[:, 1:].detach().amax(-1) * ~batch["terminated"][:, :-1]
        chosen = values.gather(-1, batch["action"][..., None])[:, :-1, 0]
        known = batch.mask[:, 1:] | batch["terminated"][:, :-1]
        loss = (batch["reward"][:, :-1] + GAMMA * future - chosen)[known].square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def run(agent, rounds, rng, buf=None):
    """Steps every environment `rounds` times. With a buffer, it explores and learns."""
    envs, rewards = [Corridor(rng) for _ in range(ENVS)], []
    memory = StateBuffer(Discrete(2), initial_state=np.zeros(HIDDEN, np.float32))
    for count in range(rounds):
        steps = [memory({"obs": env.obs}, env_id) for env_id, env in enumerate(envs)]
        for env_id, (action, state) in enumerate(zip(*agent.act(steps), strict=True)):
            action = rng.integers(2) if buf is not None and rng.random() < 0.3 else action
            reward, done = envs[env_id].step(action)
            memory.record(action, state, env_id)
            if buf is not None:
                buf.add(steps[env_id], action=action, reward=reward, terminated=done, stream=env_id)
            if done:
                rewards.append(reward)
                envs[env_id].reset()
                memory.reset(env_id)
        if buf is not None and count >= LENGTH:
            agent.learn(buf.sample_sequences(64, LENGTH, pad=True).to_torch())
    return np.mean(rewards)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    agent, rng = Agent(), np.random.default_rng(0)
    print(f"recall before: {run(agent, 100, rng):.2f}")
    # A small capacity keeps the stored states close to what the network now computes.
    with tempfile.TemporaryDirectory() as folder, dr.open(folder, capacity=1000, seed=0) as buf:
        run(agent, args.steps // ENVS, rng, buf)
    print(f"recall after: {run(agent, 100, rng):.2f}")


if __name__ == "__main__":
    main()
