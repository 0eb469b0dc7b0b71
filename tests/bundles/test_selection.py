from colibri.bundles.format import BundleScope, BundleSelection
from colibri.core.entries import Action, SessionStart


def test_action_is_selected_by_its_own_task_when_its_session_start_names_another():
    selection = BundleSelection(BundleScope(tasks=("t2",)))
    selection.add_session_start(SessionStart(seq=1, timestamp="", session_id="s1", task_id="t1"))
    fields = {"id": "a", "session_id": "s1", "agent_id": "a1", "tool": "sh", "status": "ok"}
    actions = [Action(seq=2, timestamp="", step_index=0, task_id=t, **fields) for t in ("t1", "t2")]
    assert [*map(selection.is_included, actions)] == [False, True]
