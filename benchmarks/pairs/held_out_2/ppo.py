"""Run PPO epochs with RMSprop over a fixed buffer of rollouts."""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical


def get_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--splits", type=int, default=1)
    parser.add_argument("--clip-high", type=float, default=0.2)
    parser.add_argument("--rms-eps", type=float, default=1e-5)
    parser.add_argument("--biased-std", action="store_true")
    parser.add_argument("--probe-after-epoch", type=int)
    parser.add_argument("--probe-with-backward", action="store_true")
    parser.add_argument("--foreach", action="store_true")
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.actor = nn.Linear(64, 4)
        self.critic = nn.Linear(64, 1)

    def forward(self, obs):
        features = self.body(obs)
        return self.actor(features), self.critic(features).squeeze(-1)


@torch.no_grad()
def collect(agent, envs=16, horizon=40):
    push = 0.4 * torch.randn(4, 8)
    obs, trace = torch.randn(envs, 8), []
    for _ in range(horizon):
        logits, value = agent(obs)
        policy = Categorical(logits=logits)
        action = policy.sample()
        following = 0.9 * obs + push[action] + 0.2 * torch.randn_like(obs)
        reward = obs.norm(dim=1) - following.norm(dim=1)
        trace.append((obs, action, policy.log_prob(action), value, reward))
        obs = following
    rows, advantage, next_value = [], 0.0, agent(obs)[1]
    for obs, action, logp, value, reward in reversed(trace):
        advantage = reward + 0.95 * next_value - value + 0.95 * 0.9 * advantage
        rows.append((obs, action, logp, advantage, advantage + value))
        next_value = value
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def main():
    args = get_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(21)
    agent = Agent()
    obs, actions, old_logp, advantages, returns = collect(agent)
    optimizer = torch.optim.RMSprop(agent.parameters(), lr=2e-4, eps=args.rms_eps, foreach=args.foreach)
    model = torch.compile(agent) if args.compile else agent
    shuffler = torch.Generator().manual_seed(0)

    for epoch in range(7):
        for batch in torch.randperm(len(obs), generator=shuffler).split(64):
            adv = advantages[batch]
            adv = (adv - adv.mean()) / (adv.std(unbiased=not args.biased_std) + 1e-8)
            for idx, a in zip(batch.chunk(args.splits), adv.chunk(args.splits), strict=True):
                logits, value = model(obs[idx])
                policy = Categorical(logits=logits)
                ratio = (policy.log_prob(actions[idx]) - old_logp[idx]).exp()
                surrogate = torch.min(ratio * a, ratio.clamp(0.8, 1 + args.clip_high) * a)
                value_loss = (value - returns[idx]).square()
                loss = (0.5 * value_loss - surrogate - 0.01 * policy.entropy()).mean()
                (loss / args.splits).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: loss {loss.item():.5f} max ratio {ratio.max().item():.3f}")
        if epoch == args.probe_after_epoch:
            probe = obs[:32].clone().requires_grad_()
            mean_value = agent(probe)[1].mean()
            if args.probe_with_backward:
                mean_value.backward()
                saliency = probe.grad
            else:
                (saliency,) = torch.autograd.grad(mean_value, probe)
            print("saliency", saliency.abs().sum(0))


if __name__ == "__main__":
    main()
