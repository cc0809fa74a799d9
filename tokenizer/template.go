package tokenizer

import (
	"errors"
	"fmt"

	"github.com/ardanlabs/jinja"
)

// A chatTemplate renders conversations as transformers does.
type chatTemplate struct {
	compiled *jinja.Template
	tokens   map[string]string // bos_token and the like
	// header opens an assistant turn and footer closes one, as far as a sample conversation shows.
	header, footer string
}

func newChatTemplate(src *source) (c *chatTemplate, err error) {
	if src.template == "" {
		return nil, errors.New("the tokenizer has no chat template, which messages need: " +
			"use an instruction-tuned model, or put a chat_template.jinja beside tokenizer.json")
	}
	defer explainTemplateError(&err)
	c = &chatTemplate{tokens: map[string]string{}}
	if c.compiled, err = jinja.Compile(src.template); err != nil {
		return nil, err
	}
	for _, name := range tokenNames() {
		if token := src.namedToken(name); token != "" {
			c.tokens[name] = token
		}
	}
	c.learnLayout()
	return c, nil
}

func (c *chatTemplate) render(messages []Message, generationPrompt bool) (text string, err error) {
	if len(messages) == 0 {
		return "", errors.New("the conversation has no messages")
	}
	defer explainTemplateError(&err)
	list := make([]jinja.Value, len(messages))
	for i, message := range messages {
		list[i] = jinja.NewDict()
		list[i].AsDict().Set("role", jinja.NewString(message.Role))
		list[i].AsDict().Set("content", jinja.NewString(message.Content))
	}
	values := map[string]jinja.Value{
		"messages":              jinja.NewList(list),
		"add_generation_prompt": jinja.NewBool(generationPrompt),
		"tools":                 jinja.None(),
		"documents":             jinja.None(),
	}
	for name, token := range c.tokens {
		values[name] = jinja.NewString(token)
	}
	return c.compiled.RenderValues(values)
}

// explainTemplateError is deferred. The Jinja library panics on some values of the wrong type.
func explainTemplateError(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("%v", cause)
	}
	if *err != nil {
		*err = fmt.Errorf("chat template: %w", *err)
	}
}
