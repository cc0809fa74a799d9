package tokenizer

import "slices"

// A Message is one turn of a conversation. Role is "system", "user", "assistant" or whatever the template knows.
type Message struct{ Role, Content string }

// EncodeChat lays out a conversation with the model's chat template and returns its ids. target marks the tokens that
// the model generates: each assistant turn after its header, up to and including the token that ends the turn.
// Special tokens come from the template alone, as in transformers, so a start token is never doubled.
// A template that asks for the date gets 26 July 2024, so that training data is the same on every day.
func (t *Tokenizer) EncodeChat(messages []Message) (ids []int32, target []bool, err error) {
	template, err := t.chat()
	if err != nil {
		return nil, nil, err
	}
	text, err := template.render(messages, false)
	if err != nil {
		return nil, nil, err
	}
	if err := template.checkRoles(messages, text); err != nil {
		return nil, nil, err
	}
	turns, err := template.assistantTurns(messages, text)
	if err != nil {
		return nil, nil, err
	}
	offsets := make([]int, 0, 3*len(turns))
	for _, turn := range turns {
		offsets = append(offsets, turn.start, turn.contentEnd, turn.end)
	}
	ids, cuts := t.encodeWithCuts(text, offsets)
	target = make([]bool, len(ids))
	for turn := range slices.Chunk(cuts, 3) {
		end := turn[2].through
		if end == turn[1].through && end < len(ids) && t.special[ids[end]] {
			end++ // the last turn, from which the footer was learnt, may end with another token than this one
		}
		for i := turn[0].before; i < end; i++ {
			target[i] = true
			if i >= turn[1].through && t.special[ids[i]] {
				break // what follows the end token is layout
			}
		}
	}
	return ids, target, nil
}

// EncodeChatPrompt returns the ids of a conversation, followed by the header that asks for the assistant's next turn.
func (t *Tokenizer) EncodeChatPrompt(messages []Message) ([]int32, error) {
	template, err := t.chat()
	if err != nil {
		return nil, err
	}
	text, err := template.render(messages, true)
	if err != nil {
		return nil, err
	}
	return t.Encode(text), nil
}

// TurnEndToken returns the special token that ends the assistant's turn, and whether the chat template has one.
// In a model that is not yet tuned for chat, it often differs from EndToken.
func (t *Tokenizer) TurnEndToken() (int32, bool) {
	ids, target, _ := t.EncodeChat([]Message{{"user", "question"}, {assistantRole, "answer"}}) // an error gives no ids
	for i, id := range slices.Backward(ids) {
		if target[i] {
			return id, t.special[id]
		}
	}
	return 0, false
}

// A cut is an offset in a text, counted in tokens: those wholly before it, and those with one that straddles it.
type cut struct{ before, through int }

// encodeWithCuts is Encode that also places ascending byte offsets among the tokens. Normalizers move bytes about, so
// an offset inside a segment is placed by comparing the segment's ids with those of its beginning.
func (t *Tokenizer) encodeWithCuts(text string, offsets []int) ([]int32, []cut) {
	w := t.workspace()
	defer t.release(w)
	cuts := make([]cut, 0, len(offsets))
	t.rawTokens.split(text, func(start, end int, id int32) {
		from := len(w.ids)
		t.encodeSegment(w, text[start:end], start == 0, id)
		to := len(w.ids)
		for len(cuts) < len(offsets) && offsets[len(cuts)] < end {
			c := cut{from, from}
			if offset := offsets[len(cuts)]; offset > start && id == noToken {
				t.encodeSegment(w, text[start:offset], start == 0, id)
				for c.before < to && to+c.before-from < len(w.ids) && w.ids[c.before] == w.ids[to+c.before-from] {
					c.before++
				}
				c.through = min(from+len(w.ids)-to, c.before+1, to)
				w.ids = w.ids[:to]
			}
			cuts = append(cuts, c)
		}
	})
	for len(cuts) < len(offsets) {
		cuts = append(cuts, cut{len(w.ids), len(w.ids)})
	}
	return slices.Clone(w.ids), cuts
}
