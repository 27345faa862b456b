package main

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/types"
	"path/filepath"
	"slices"
	"strings"
)

// restriction reserves some methods for one package. The package that declares them may use them too, and so may tests.
type restriction struct {
	pkg, receiver string
	methods       []string
	owner         string
	purpose       string
}

const changesCounts = "change block maps, reference counts and totals"

var restrictions = []restriction{
	{
		pkg: "index", receiver: "Batch", owner: "internal/txn", purpose: changesCounts,
		methods: []string{
			"SetMapPage", "SetTotals", "SetSegment", "SetSnapshot", "SetSetting", "DeleteSnapshot", "BlockTable", "StagedTable",
			"Preserve", "Restore", "Drop", "DropStaged", "Exclude", "MatchTree", "SetLinkCount", "SetReview",
		},
	},
	{pkg: "index", receiver: "BlockTable", methods: []string{"Set", "Save"}, owner: "internal/txn", purpose: changesCounts},
	{pkg: "index", receiver: "Patch", methods: []string{"MatchTree", "DropStaged"}, owner: "internal/txn", purpose: changesCounts},
	{pkg: "index", receiver: "Index", methods: []string{"Committed", "Replay", "ReplayPart"}, owner: "internal/txn", purpose: changesCounts},
	{pkg: "blockstore", receiver: "Segments", methods: []string{"Read", "ReadDirect"}, owner: "internal/blocks", purpose: "read payloads"},
}

// checkOwners reports each use of a restricted method outside its owner. It compares the methods that the type checker
// resolves, so it also finds method values and calls through an embedded field. It cannot see a call through an interface.
func (c *checker) checkOwners(m module, rules []restriction) error {
	restricted, err := resolveMethods(m.imports, rules)
	if err != nil {
		return err
	}
	for _, pkg := range m.packages {
		name, ours := strings.CutPrefix(pkg.ImportPath, modulePrefix)
		if !ours {
			continue
		}
		uses, err := c.usesIn(pkg, m.imports)
		if err != nil {
			return err
		}
		// The declaring package is checked from source, so its own uses resolve to other objects and never match.
		for use, object := range uses {
			if rule, found := restricted[object]; found && name != rule.owner {
				c.report(use, "%s must not use %s.%s.%s; only %s may %s", name, rule.pkg, rule.receiver, use.Name, rule.owner, rule.purpose)
			}
		}
	}
	slices.Sort(c.violations)
	return nil
}

// resolveMethods finds the methods that the rules name. A missing one is an error, so that a rename cannot disable a rule.
func resolveMethods(imports types.Importer, rules []restriction) (map[types.Object]restriction, error) {
	restricted := map[types.Object]restriction{}
	for _, rule := range rules {
		pkg, err := imports.Import(modulePrefix + rule.pkg)
		if err != nil {
			return nil, fmt.Errorf("loading %s: %w", rule.pkg, err)
		}
		receiver := pkg.Scope().Lookup(rule.receiver)
		for _, name := range rule.methods {
			var method types.Object
			if receiver != nil {
				method, _, _ = types.LookupFieldOrMethod(receiver.Type(), true, pkg, name)
			}
			if method == nil {
				return nil, fmt.Errorf("%s.%s.%s does not exist; update scripts/archcheck/owners.go", rule.pkg, rule.receiver, name)
			}
			restricted[method] = rule
		}
	}
	return restricted, nil
}

// usesIn type-checks a package without its tests, and returns the object that each identifier refers to.
func (c *checker) usesIn(pkg listedPackage, imports types.Importer) (map[*ast.Ident]types.Object, error) {
	var files []*ast.File
	for _, name := range pkg.GoFiles {
		file, err := parser.ParseFile(c.positions, filepath.Join(pkg.Dir, name), nil, parser.SkipObjectResolution)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
	info := &types.Info{Uses: map[*ast.Ident]types.Object{}}
	config := types.Config{Importer: imports}
	_, err := config.Check(pkg.ImportPath, c.positions, files, info)
	return info.Uses, err
}
