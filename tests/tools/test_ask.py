from roundpen import ask_user
from roundpen.testing import call
from tests.support.tools import results_of


async def test_the_answer_or_the_lack_of_one_goes_to_the_model():
    async def later(question):
        return f"Not {question}"

    [plain] = await results_of([ask_user(str.upper)], call("ask_user", question="red?"))
    [awaited] = await results_of([ask_user(later)], call("ask_user", question="red?"))
    [silent] = await results_of([ask_user(lambda question: None)], call("ask_user", question="red?"))
    assert (plain.content, awaited.content) == ("RED?", "Not red?")
    assert "gave no answer" in silent.content
