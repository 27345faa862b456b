package api

import (
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func FuzzTextSurvivesJSON(f *testing.F) {
	for _, seed := range []string{"", "café", "caf\xe9", "\ufffd", "a\n\x00\"<", "\xed\xb3\xbf"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, sent string) {
		line, err := json.Marshal(Text(sent))
		require.NoError(t, err)
		var received Text
		require.NoError(t, json.Unmarshal(line, &received))
		require.Equal(t, sent, string(received))
	})
}

func TestTextThatWouldChangeIsRefused(t *testing.T) {
	for _, value := range []string{`"\udcff"`, "\"\xff\"", `"\ufffd"`, `{}`, `{"base64":"?"}`, `7`} {
		require.Error(t, json.Unmarshal([]byte(value), new(Text)), value)
	}
}

// Every JSON key, command, code, state and reply type in this package is a string literal of one of two forms.
func TestSpecificationNamesEverything(t *testing.T) {
	page, err := os.ReadFile("../../docs/protocol.md")
	require.NoError(t, err)
	wireName := regexp.MustCompile(`^(?:json:"([a-z0-9_]+).*"|([a-z]+(?:-[a-z]+)*))$`)
	paths, err := filepath.Glob("*.go")
	require.NoError(t, err)
	checked := 0
	for _, path := range paths {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
		require.NoError(t, err)
		ast.Inspect(file, func(node ast.Node) bool {
			if literal, ok := node.(*ast.BasicLit); ok && literal.Kind == token.STRING {
				text, _ := strconv.Unquote(literal.Value) // The parser has accepted it.
				if match := wireName.FindStringSubmatch(text); match != nil {
					checked++
					name := match[1] + match[2]
					assert.True(t, regexp.MustCompile("[`\".]"+name+"[`\".]").Match(page), "docs/protocol.md does not name %q", name)
				}
			}
			_, isImport := node.(*ast.ImportSpec)
			return !isImport
		})
	}
	require.Positive(t, checked)
}
