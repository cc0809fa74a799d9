package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const modulesFile, poolingFile, lengthFile = "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"

// sentenceFiles are those in which sentence-transformers says how a model's hidden states become one vector.
var sentenceFiles = []string{modulesFile, poolingFile, lengthFile}

// poolsFirstToken reports whether a model embeds a text by its first token, and not by the mean. It refuses any third way.
func poolsFirstToken(dir string) (bool, error) {
	var modules []struct{ Type string }
	var pooling map[string]any
	if err := errors.Join(readIfThere(dir, modulesFile, &modules), readIfThere(dir, poolingFile, &pooling)); err != nil {
		return false, err
	}
	for _, m := range modules {
		if kind := m.Type[strings.LastIndexByte(m.Type, '.')+1:]; !slices.Contains([]string{"Transformer", "Pooling", "Normalize"}, kind) {
			return false, fmt.Errorf("the model's %s has a %q, which this program lacks", modulesFile, kind)
		}
	}
	var modes []string
	for key, value := range pooling {
		if mode, ok := strings.CutPrefix(key, "pooling_mode_"); ok && value == true {
			modes = append(modes, mode)
		} else if key == "pooling_mode" {
			modes = append(modes, fmt.Sprint(value))
		}
	}
	switch strings.Join(modes, " ") {
	case "", "mean", "mean_tokens":
		return false, nil
	case "cls", "cls_token":
		return true, nil
	}
	return false, fmt.Errorf("the model's %s pools by %q, but this program only by the mean or by the first token", poolingFile, modes)
}

func readIfThere(dir, name string, into any) error {
	text, err := os.ReadFile(filepath.Join(dir, name))
	if err == nil {
		err = json.Unmarshal(text, into)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("the model's %s: %w", name, err)
	}
	return nil
}

// copySentenceFiles gives a folder the files of another, which may be "", and no older ones.
func copySentenceFiles(to, from string) error {
	for _, name := range sentenceFiles {
		var content json.RawMessage
		if from != "" {
			if err := readIfThere(from, name, &content); err != nil {
				return err
			}
		}
		path := filepath.Join(to, name)
		err := os.Remove(path)
		if content != nil {
			err = errors.Join(os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, content, 0o666))
		}
		if err != nil && (content != nil || !errors.Is(err, fs.ErrNotExist)) {
			return err
		}
	}
	return nil
}
