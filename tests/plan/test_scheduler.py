from shmloader.plan.orders import Load
from shmloader.plan.pace import Pace
from shmloader.plan.scheduler import Scheduler
from shmloader.plan.slots import Slots
from shmloader.plan.tasks import STRIKES, Task


def test_shared_blame_never_condemns_a_task():
    scheduler, pace = Scheduler(Slots(1 << 20), 1, None, False), Pace(seconds=1e-6)
    scheduler.sends_ahead, strikes = True, [0, 0, 0]
    for worker in range(2 * STRIKES):
        scheduler.dispatch(0.0)
        scheduler.joined(worker)
        order = Load(0, [0], [1], False, None)
        tasks = [scheduler.submit(Task(order, pace, 1, 64, is_patient=not i)) for i in range(3)]
        scheduler.dispatch(0.0)
        scheduler.died(worker, "was killed")
        assert [task.crash for task in tasks] == ["was killed", "was killed", None]
        strikes = [task.strikes_after(n) if task.crash else n for task, n in zip(tasks, strikes, strict=True)]
        scheduler.abandon_all()
    assert strikes == [1, 1, 0]
