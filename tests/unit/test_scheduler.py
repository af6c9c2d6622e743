import random
from types import SimpleNamespace

from keyrun.plan.scheduler import Capacity, Frontier, Queue, priorities


def task(name, deps=(), cpus=1, memory=1):
    return SimpleNamespace(name=name, deps=tuple(deps), recipe=SimpleNamespace(cpus=cpus, memory=memory))


def test_failures_and_what_they_need_come_first_then_the_longest_path():
    tasks = {t.name: t for t in [task("slow"), task("a"), task("b", "a"), task("c"), task("red", "c"), task("new")]}
    ranked = priorities(tasks, {"red": 1}, {"slow": 8, "a": 5, "b": 5, "c": 0.1, "red": 0.1})
    assert sorted(ranked, key=ranked.get) == ["c", "red", "a", "slow", "b", "new"]


def test_nothing_overtakes_a_task_that_waits_for_room():
    queue = Queue(Capacity(cpus=4, memory=100))
    for rank, waiting in enumerate([task("small"), task("large", cpus=4), task("next")]):
        queue.add(waiting, (False, rank))
    assert (queue.admit(), queue.admit()) == ("small", None)
    queue.release("small")
    assert (queue.admit(), queue.admit()) == ("large", None)


def test_random_graphs_finish_in_order_and_within_capacity():
    for seed in range(200):
        dice = random.Random(seed)
        tasks = {}
        for name in map(str, range(30)):
            deps = dice.sample(list(tasks), min(len(tasks), dice.randint(0, 3)))
            tasks[name] = task(name, deps, dice.randint(1, 5), dice.randint(1, 12))
        frontier, queue, ranked = Frontier(tasks), Queue(Capacity(4, 10)), priorities(tasks, {}, {})
        running, done = [], set()
        while len(done) < len(tasks):
            for name in frontier.take():
                assert done.issuperset(tasks[name].deps)
                queue.add(tasks[name], ranked[name])
            running += iter(queue.admit, None)
            cpus, memory = (sum(getattr(tasks[name].recipe, size) for name in running) for size in ("cpus", "memory"))
            assert len(running) == 1 or (cpus <= 4 and memory <= 10)
            name = running.pop(dice.randrange(len(running)))
            done.add(name)
            queue.release(name)
            frontier.passed(name)
