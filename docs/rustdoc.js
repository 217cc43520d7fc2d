// In rustdoc each page of the manual is a module, and the files beside it are not published.
for (const link of document.querySelectorAll('.docblock a[href*=".md"]')) {
  link.href = link.getAttribute("href").replace(/^(\w+)\.md/, "../$1/index.html");
}
for (const image of document.querySelectorAll(".docblock img")) {
  image.remove();
}
