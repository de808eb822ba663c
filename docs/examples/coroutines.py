"""Each env of a pool is driven by a coroutine of its own, as an agent that calls a model is."""

import asyncio
import functools

import gymnasium

from shmvec import ShmEnvPool


async def play_all(pool, agent):
    """Run `agent(step, obs)` for each env. `await step(action)` gives its next observation."""
    replies = {}

    async def step(env, action):
        replies[env] = asyncio.get_running_loop().create_future()
        pool.send([action], [env])
        return await replies[env]

    async def deliver():
        while True:
            obs, *_, info = await pool.recv_async(min_size=1)
            for env, own in zip(info["env_id"], obs, strict=True):
                replies[env].set_result(own)

    pool.async_reset(seed=0)
    first = (await pool.recv_async())[0]
    agents = asyncio.gather(*(agent(functools.partial(step, i), x) for i, x in enumerate(first)))
    tasks = [agents, asyncio.create_task(deliver())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()  # A failure of an env is raised here.
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def walk_down(step, obs):
    for _ in range(2):
        obs = await step(1)
    return int(obs)


if __name__ == "__main__":
    with ShmEnvPool([lambda: gymnasium.make("FrozenLake-v1", is_slippery=False)] * 4) as pool:
        print(asyncio.run(play_all(pool, walk_down)))
