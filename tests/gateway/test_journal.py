from roundpen import AssistantMessage, Reply, ToolCall, Usage
from roundpen.gateway.call import ModelCall
from roundpen.gateway.journal import Journal
from roundpen.gateway.upstream import CHAT


class Talk:
    """An agent's conversation, whose calls go into a journal."""

    def __init__(self, journal, task):
        self.journal, self.messages = journal, [{"role": "user", "content": task}]

    def turn(self, text="", call_id=None):
        calls = [ToolCall(name="bash", arguments={"command": text}, id=call_id)] if call_id else []
        reply = Reply(message=AssistantMessage(content=text, tool_calls=calls))
        messages = list(CHAT.read_messages({"messages": self.messages}))
        self.journal.add_call(
            ModelCall(CHAT, CHAT.path, {}, messages=messages, reply=reply, usage=Usage(calls=1))
        )
        sent_back = [{"id": call_id, "function": {"name": "bash", "arguments": {"command": text}}}] * len(
            calls
        )
        self.messages.append({"role": "assistant", "content": text, "tool_calls": sent_back})

    def tell(self, text, call_id=None):
        self.messages.append(
            {"role": "tool" if call_id else "user", "content": text, "tool_call_id": call_id}
        )


def told(journal):
    return [event.message.content for event in journal.events() if event.type == "message_added"]


def results(journal):
    finished = [event for event in journal.events() if event.type == "tool_finished"]
    return [(event.call.arguments["command"], event.result.content) for event in finished]


def test_a_message_that_the_agent_repeats_is_kept_each_time():
    talk = Talk(journal := Journal("agent", "m"), "Count.")
    for number in "123":
        talk.turn(number)
        talk.tell("Go on.")
    assert told(journal) == ["Count.", "Go on.", "Go on."]


def test_results_find_their_calls_when_a_server_uses_one_id_for_all():
    talk = Talk(journal := Journal("agent", "m"), "Look.")
    for command, output in (("ls", "same"), ("pwd", "/"), ("ls -a", "same")):
        talk.turn(command, "call_0")
        talk.tell(output, "call_0")
    talk.turn("Done.")
    assert (results(journal), told(journal)) == ([("ls", "same"), ("pwd", "/"), ("ls -a", "same")], ["Look."])


def test_a_result_joins_its_call_after_another_conversations_turns():
    journal = Journal("agent", "m")
    lead, helper = Talk(journal, "Lead."), Talk(journal, "Help.")
    lead.turn("delegate", "a")
    helper.turn("Helped.")
    lead.tell("It helped.", "a")
    lead.turn("Done.")
    assert (results(journal), told(journal)) == ([("delegate", "It helped.")], ["Lead.", "Help."])


def test_a_history_that_is_edited_early_on_is_not_stored_again():
    talk = Talk(journal := Journal("agent", "m"), "Start.")
    for number in range(20):
        talk.messages[0]["content"] = f"Start. It is turn {number}."
        talk.turn(f"step {number}", f"call_{number}")
        talk.tell(f"output {number}", f"call_{number}")
    assert (len(told(journal)), len(results(journal))) == (20, 19)


def test_a_history_in_one_growing_message_is_not_stored_again():
    journal, history = Journal("agent", "m"), "The task. " * 1000
    for number in range(20):
        Talk(journal, history := f"{history}Step {number}. ").turn("Next.")
    assert told(journal)[-1].endswith("and then:]\nStep 19. ")
    assert len("".join(told(journal))) < 1.2 * len(history)
